"""Opening an audio or video file, and selecting its audio track."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import av
from av.error import FFmpegError
from av.stream import Disposition

from ..errors import MoonshineError, get_first_line

# PyAV before 19, which Python 3.10 installs, rejects a file whose tags are not UTF-8.
_TAG_OPTIONS: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
)

# Each entry is an ISO 639-1 code, and then its ISO 639-2 codes and close variants.
_LANGUAGE_CODES = """
aa/aar ab/abk ae/ave af/afr ak/aka am/amh an/arg ar/ara as/asm av/ava ay/aym az/aze ba/bak be/bel
bg/bul bi/bis bm/bam bn/ben bo/bod/tib br/bre bs/bos ca/cat ce/che ch/cha co/cos cr/cre cs/ces/cze
cu/chu cv/chv cy/cym/wel da/dan de/deu/ger dv/div dz/dzo ee/ewe el/ell/gre en/eng eo/epo es/spa
et/est eu/eus/baq fa/fas/per ff/ful fi/fin fj/fij fo/fao fr/fra/fre fy/fry ga/gle gd/gla gl/glg
gn/grn gu/guj gv/glv ha/hau he/heb/iw hi/hin ho/hmo hr/hrv ht/hat hu/hun hy/hye/arm hz/her ia/ina
id/ind/in ie/ile ig/ibo ii/iii ik/ipk io/ido is/isl/ice it/ita iu/iku ja/jpn jv/jav ka/kat/geo
kg/kon ki/kik kj/kua kk/kaz kl/kal km/khm kn/kan ko/kor kr/kau ks/kas ku/kur kv/kom kw/cor ky/kir
la/lat lb/ltz lg/lug li/lim ln/lin lo/lao lt/lit lu/lub lv/lav mg/mlg mh/mah mi/mri/mao mk/mkd/mac
ml/mal mn/mon mr/mar ms/msa/may mt/mlt my/mya/bur na/nau nd/nde ne/nep ng/ndo nl/nld/dut
no/nor/nb/nob/nn/nno nr/nbl nv/nav ny/nya oc/oci oj/oji om/orm or/ori os/oss pa/pan pi/pli pl/pol
ps/pus pt/por qu/que rm/roh rn/run ro/ron/rum ru/rus rw/kin sa/san sc/srd sd/snd se/sme sg/sag
si/sin sk/slk/slo sl/slv sm/smo sn/sna so/som sq/sqi/alb sr/srp ss/ssw st/sot su/sun sv/swe sw/swa
ta/tam te/tel tg/tgk th/tha ti/tir tk/tuk tl/tgl/fil tn/tsn to/ton tr/tur ts/tso tt/tat tw/twi
ty/tah ug/uig uk/ukr ur/urd uz/uzb ve/ven vi/vie vo/vol wa/wln wo/wol xh/xho yi/yid yo/yor za/zha
zh/zho/chi/cmn zu/zul
"""


def open_media(path: Path) -> Any:
    if not path.exists() or path.is_dir():
        raise MoonshineError(f"{path} is not a file. Check the path.")
    if path.is_file() and not path.stat().st_size:
        raise MoonshineError(f"{path} is empty. Record or copy it again.")
    try:
        # An absolute path is never parsed as a URL, and the whitelist blocks URLs in playlists.
        media = av.open(
            str(path.absolute()), options={"protocol_whitelist": "file"}, **_TAG_OPTIONS
        )
    except FFmpegError as error:
        raise build_read_error(path, error) from error
    if not media.streams.audio:
        media.close()
        raise MoonshineError(f"{path} has no audio track. Pass a file with audio.")
    return media


def select_track(
    media: Any, path: Path, track: int | None, language: str, report: Callable[[str], None]
) -> Any:
    """Return the 1-based `track` or, if it is None, the best stream for `language`."""
    streams = list(media.streams.audio)
    names = [f"{i} ({_get_language_tag(s) or 'untagged'})" for i, s in enumerate(streams, 1)]
    if track is not None:
        if not 1 <= track <= len(streams):
            raise MoonshineError(f"{path} has no audio track {track}. Choose {', '.join(names)}.")
        return streams[track - 1]
    tags = find_language_tags(language)

    def rank_stream(stream: Any) -> tuple[bool, bool, bool]:
        is_commentary = stream.disposition & (Disposition.comment | Disposition.visual_impaired)
        is_default = bool(stream.disposition & Disposition.default)
        return _get_language_tag(stream) in tags, not is_commentary, is_default

    best = max(streams, key=rank_stream)
    if len(streams) > 1:
        report(
            f"{path}: using audio track {names[streams.index(best)]}. "
            f"--track selects one of {', '.join(names)}."
        )
    return best


def get_stated_duration(media: Any) -> float | None:
    return media.duration / av.time_base if media.duration else None


def build_read_error(path: Path, error: Exception) -> MoonshineError:
    cause = getattr(error, "strerror", None) or get_first_line(error)
    return MoonshineError(
        f"{path} is corrupt or is not audio that FFmpeg reads ({cause}). "
        "Save it again as WAV, FLAC or MP3."
    )


def _get_language_tag(stream: Any) -> str:
    """Return "en" for "en-GB". The tag is untrusted and gets printed, so keep only letters."""
    return "".join(filter(str.isalpha, (stream.language or "").lower().partition("-")[0]))[:8]


def find_language_tags(language: str) -> Sequence[str]:
    """Return all ISO 639 codes equivalent to `language`, ignoring its region subtag."""
    code = language.lower().replace("_", "-").partition("-")[0]
    entries = (entry.split("/") for entry in _LANGUAGE_CODES.split())
    return next((codes for codes in entries if code in codes), [code] if code else [])
