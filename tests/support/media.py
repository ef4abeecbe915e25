"""Encodes images and audio as the bytes of a file."""

import io

import av
import numpy as np


def encode_image(image, format="PNG", **options):
    """Returns the Pillow `image` as a file in `format`."""
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def encode_audio(channels, rate, codec, format):
    """Returns `channels`, which has a row of float samples for each channel, as a file."""
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.array(channels, np.float32), "fltp", layout)
        frame.rate = rate
        frame.pts = 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
