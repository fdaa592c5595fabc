"""Writing audio files with the irregularities of real ones."""

from fractions import Fraction

import av
import numpy as np

from moonshine_export.runtime.audio.samples import write_wav

SECOND = 16000
_FRAME_SAMPLES = 1600


def make_silence(seconds):
    return np.zeros(int(seconds * SECOND), np.float32)


def write_media(path, codec, *tracks, languages=(), default=0):
    """Each track is a list of (start in seconds, samples). Samples are mono or [2, count]."""
    with av.open(str(path), "w") as media:
        streams = []
        for index, track in enumerate(tracks):
            layout = "stereo" if track[0][1].ndim == 2 else "mono"
            stream = media.add_stream(codec, SECOND, layout=layout)
            stream.disposition = av.stream.Disposition.default if index == default else 0
            if languages:
                stream.metadata["language"] = languages[index]
            streams.append(stream)
        for stream, track in zip(streams, tracks, strict=True):
            for start, samples in track:
                for offset in range(0, samples.shape[-1], _FRAME_SAMPLES):
                    block = np.atleast_2d(samples)[:, offset : offset + _FRAME_SAMPLES].copy()
                    frame = av.AudioFrame.from_ndarray(block, "fltp", stream.layout.name)
                    frame.sample_rate, frame.time_base = SECOND, Fraction(1, SECOND)
                    frame.pts = round(start * SECOND) + offset
                    media.mux(stream.encode(frame))
            media.mux(stream.encode(None))
    return path


def write_latin1_tagged_wav(path, samples):
    """Windows programs write a title in the system's code page, which is not valid UTF-8."""
    write_wav(path, samples)
    content = path.read_bytes()
    tags = b"LIST\x12\0\0\0INFOINAM\6\0\0\0Se\xf1or\0"
    body = content[8:36] + tags + content[36:]
    path.write_bytes(b"RIFF" + len(body).to_bytes(4, "little") + body)
    return path


def find_onsets(samples):
    """Return the start, in seconds, of each sound that follows 0.5 s of silence."""
    loud = np.flatnonzero(np.abs(samples) > 0.1)
    return loud[np.diff(loud, prepend=-SECOND) > SECOND // 2] / SECOND
