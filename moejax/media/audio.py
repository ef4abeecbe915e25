"""Decodes audio to mono samples at 16 kHz, and computes log-mel spectrograms."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from jaxtyping import Float
lazy import av
lazy import scipy.fft
lazy import scipy.sparse

from moejax.errors import MoejaxError

SAMPLE_RATE = 16000
_MAX_SECONDS = 3600
_MIN_SAMPLE_RATE = 1000
_FFT_BATCH_SIZE = 1024  # frames
_TAG_PREFIXES = (b"ID3", b"TAG", b"APETAGEX")
# The demuxers of these formats drop corrupt data without an error, but timestamps count samples.
_GAPLESS_FORMATS = ("flac", "ogg")
_MAX_GAP_SECONDS = 0.05  # Vorbis timestamps are off by up to half of a window
# Slaney's mel scale is linear up to 1 kHz, which is 15 mels. Above that, every 27 mels multiply
# the frequency by 6.4.
_MIN_LOG_HERTZ = 1000
_MIN_LOG_MEL = 15
_FREQUENCY_RATIO_PER_MEL = 6.4 ** (1 / 27)


def decode_audio(file: BinaryIO, name: str) -> Float[np.ndarray, " num_samples"]:
    """Returns the samples of the audio in `file`, which error messages refer to as `name`."""
    chunks = [np.zeros(0, np.float32)]
    sample_count = 0
    try:
        # With no protocols, a playlist cannot make FFmpeg open another file or a URL.
        with av.open(file, "r", container_options={"protocol_whitelist": "none"}) as container:
            if not container.streams.audio:
                raise MoejaxError(f"{name} has no audio stream")
            for frame in _resample_frames(_decode_frames(container, name)):
                chunks.append(frame.to_ndarray().mean(axis=0))
                sample_count += frame.samples
                _validate_sample_count(sample_count)
    except av.FFmpegError as error:
        raise MoejaxError(f"cannot read {name} as audio: {error.strerror}") from error
    return validate_audio(np.concatenate(chunks))


def validate_audio(samples: Any) -> Float[np.ndarray, " num_samples"]:
    """Validates an array of mono samples, and returns it as float32."""
    samples = np.asarray(samples)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise MoejaxError(
            f"audio must be a file or a 1-dimensional float array sampled at {SAMPLE_RATE} Hz, "
            f"not {samples.dtype}{list(samples.shape)}"
        )
    _validate_sample_count(len(samples))
    if not samples.size or not np.isfinite(samples).all():
        raise MoejaxError("the audio is empty or has non-finite samples")
    return samples.astype(np.float32, copy=False)


def compute_log_mel(
    samples: Float[np.ndarray, " num_samples"],
    n_fft: int,
    hop_length: int,
    num_mel_bins: int,
    *,
    power: int,
    min_magnitude: float = 0,
) -> Float[np.ndarray, "num_frames num_mel_bins"]:
    """Returns the base-10 logarithm of the mel spectrogram, using a periodic Hann window.

    Args:
        samples: Mono audio at `SAMPLE_RATE`. It is not padded.
        n_fft: Number of samples in a frame.
        hop_length: Number of samples between the starts of consecutive frames.
        num_mel_bins: Number of mel filters.
        power: Exponent of the magnitudes: 1 for amplitude and 2 for power.
        min_magnitude: Lower bound of the magnitudes, applied before `power`.
    """
    frames = np.lib.stride_tricks.sliding_window_view(samples, n_fft)[::hop_length]
    window = np.hanning(n_fft + 1)[:-1].astype(np.float32)
    mel_chunks = []
    for start in range(0, len(frames), _FFT_BATCH_SIZE):
        spectrum = scipy.fft.rfft(frames[start : start + _FFT_BATCH_SIZE] * window)
        magnitudes = np.maximum(np.abs(spectrum), min_magnitude)
        mel_chunks.append(magnitudes**power @ _build_mel_filters(n_fft, num_mel_bins))
    return np.log10(np.maximum(np.concatenate(mel_chunks), 1e-10))


@functools.cache
def _build_mel_filters(n_fft: int, num_mel_bins: int) -> Any:
    """Returns triangular filters of equal area, as a `[num_frequencies, num_mel_bins]` matrix.

    The matrix is sparse, so multiplying by it starts no BLAS threads that would compete with XLA's.
    """
    nyquist_ratio = SAMPLE_RATE / 2 / _MIN_LOG_HERTZ
    max_mel = _MIN_LOG_MEL + np.log(nyquist_ratio) / np.log(_FREQUENCY_RATIO_PER_MEL)
    mels = np.linspace(0, max_mel, num_mel_bins + 2)
    edge_frequencies = _MIN_LOG_HERTZ * np.where(
        mels < _MIN_LOG_MEL, mels / _MIN_LOG_MEL, _FREQUENCY_RATIO_PER_MEL ** (mels - _MIN_LOG_MEL)
    )
    fft_frequencies = np.fft.rfftfreq(n_fft, 1 / SAMPLE_RATE)
    filters = [
        np.interp(fft_frequencies, vertices, [0, 2 / (vertices[2] - vertices[0]), 0])
        for vertices in np.lib.stride_tricks.sliding_window_view(edge_frequencies, 3)
    ]
    return scipy.sparse.csc_array(np.stack(filters, axis=1, dtype=np.float32))


def _decode_frames(container: Any, name: str) -> Iterator[Any]:
    """Yields the frames of the first audio stream, and raises `MoejaxError` if any are lost.

    Two kinds of undecodable packet are skipped: a tag between concatenated files, and the last
    packet, which is padding or a frame that was incomplete when the recording stopped.
    """
    decoded_seconds = 0.0
    expected_time = math.inf
    follows_invalid_packet = False
    for packet in container.demux(audio=0):
        if follows_invalid_packet and packet.size:
            raise _build_corruption_error(name, decoded_seconds)
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            follows_invalid_packet = not bytes(packet).startswith(_TAG_PREFIXES)
            continue
        for frame in frames:
            duration = frame.samples / frame.rate
            if container.format.name in _GAPLESS_FORMATS and frame.time is not None:
                if frame.time > expected_time + _MAX_GAP_SECONDS:
                    raise _build_corruption_error(name, decoded_seconds)
                expected_time = frame.time + duration
            decoded_seconds += duration
            yield frame


def _build_corruption_error(name: str, seconds: float) -> MoejaxError:
    return MoejaxError(
        f"{name} is corrupt after {seconds:.1f} seconds, and part of its audio cannot be decoded. "
        "To use the rest, re-encode it: ffmpeg -i INPUT OUTPUT.wav"
    )


def _resample_frames(frames: Iterator[Any]) -> Iterator[Any]:
    """Yields `frames` resampled to `SAMPLE_RATE`.

    Concatenated files may change the sample rate or the channel layout within one stream.
    """
    segments = itertools.groupby(
        frames, lambda frame: (frame.rate, frame.layout.name, frame.format.name)
    )
    for (sample_rate, *_), segment in segments:
        if sample_rate < _MIN_SAMPLE_RATE:  # one small packet would be upsampled to gigabytes
            raise MoejaxError(
                f"the audio has a sample rate of {sample_rate} Hz, "
                f"and the minimum is {_MIN_SAMPLE_RATE} Hz"
            )
        resampler = av.AudioResampler("fltp", rate=SAMPLE_RATE)
        for frame in itertools.chain(segment, [None]):  # None flushes the resampler
            yield from resampler.resample(frame)


def _validate_sample_count(sample_count: int) -> None:
    if sample_count > _MAX_SECONDS * SAMPLE_RATE:
        raise MoejaxError(
            f"the audio is longer than {_MAX_SECONDS} seconds; split it into shorter clips"
        )
