"""Audio decoding: codecs, resampling, downmixing and corrupt files."""

import io

import av
import numpy as np
import pytest

import moejax
from moejax.media.reader import read_media
from tests.support.family_cases import make_audio
from tests.support.media import encode_audio


@pytest.mark.parametrize(
    ("codec", "format", "sample_rate", "channel_count", "tolerance"),
    [
        ("pcm_f32le", "wav", 16000, 1, 0),
        ("pcm_s16le", "wav", 44100, 2, 1e-3),
        ("pcm_s24le", "wav", 96000, 6, 1e-3),
        ("pcm_u8", "wav", 11025, 1, 0.02),
        ("flac", "flac", 48000, 2, 1e-3),
        ("mp3", "mp3", 44100, 2, 0.1),
        ("aac", "ipod", 44100, 1, 0.1),
        ("libopus", "ogg", 48000, 2, 0.1),
    ],
)
def test_read_audio_converts_to_mono_16_khz(codec, format, sample_rate, channel_count, tolerance):
    gains = np.linspace(0.8, 1.2, channel_count) if channel_count > 1 else [1]
    channels = np.outer(gains, make_audio(1, sample_rate))
    samples = read_media("audio", encode_audio(channels, sample_rate, codec, format))
    assert 0 <= len(samples) - 16000 < 400
    interior = np.s_[800:15200]
    expected = make_audio(1)
    assert np.std(samples[interior] - expected[interior]) <= tolerance * np.std(expected)


@pytest.mark.filterwarnings("error")
def test_read_audio_skips_tags_between_concatenated_files():
    files = [encode_audio([make_audio(1, rate)], rate, "mp3", "mp3") for rate in (44100, 22050)]
    assert 32000 <= len(read_media("audio", b"".join(files))) < 36000


@pytest.mark.parametrize(
    ("codec", "format"),
    [("mp3", "mp3"), ("flac", "flac"), ("aac", "adts"), ("aac", "ipod"), ("libopus", "ogg")],
)
def test_read_audio_rejects_corruption_that_loses_samples(codec, format):
    content = bytearray(encode_audio([make_audio(3, 48000)], 48000, codec, format))
    middle = len(content) // 2
    content[middle : middle + 2000] = np.random.RandomState(0).bytes(2000)
    with pytest.raises(moejax.MoejaxError, match=r"corrupt after 1\.\d seconds"):
        read_media("audio", bytes(content))


@pytest.mark.parametrize(("codec", "format"), [("flac", "flac"), ("aac", "adts")])
def test_read_audio_accepts_incomplete_last_frame(codec, format):
    content = encode_audio([make_audio(3, 48000)], 48000, codec, format)
    assert len(read_media("audio", content[:-150])) == pytest.approx(48000, abs=500)


def test_read_audio_does_not_open_files_named_in_playlist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(encode_audio([make_audio(1)], 16000, "pcm_s16le", "wav"))
    playlist = b"ffconcat version 1.0\nfile private.wav\n"
    with av.open(io.BytesIO(playlist)) as container:  # by default, FFmpeg opens the file
        assert next(container.decode(audio=0)).samples
    with pytest.raises(moejax.MoejaxError, match="cannot read"):
        read_media("audio", playlist)
