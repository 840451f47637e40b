"""Whether a picture shows the wanted text, as read on the CPU by the PaddleOCR models that come inside RapidOCR."""

import os
from collections.abc import Iterable, Mapping
from functools import cache
from statistics import fmean
from typing import Any

from PIL import Image

from covey.rewards.images import texts
from covey.rewards.images.frames import Pixels, frames

_SETTINGS = {
    "Global.log_level": "error",  # it warns of every picture that has no text
    "Global.text_score": 0.0,
    "Global.use_cls": False,  # text that is upside down earns nothing
    "EngineConfig.onnxruntime.intra_op_num_threads": 1,  # the workers are the parallelism
    "EngineConfig.onnxruntime.inter_op_num_threads": 1,
}


def compute_score(
    solution_image: Pixels,
    ground_truth: Any = None,
    extra_info: Mapping[str, Any] | None = None,
    prompt: str = "",
    detect: bool = True,
) -> dict[str, float | str]:
    """Without `detect`, the whole picture is read as one line."""
    wanted = texts.target(ground_truth, prompt)
    readings = [read(frame, detect) for frame in frames(solution_image, texts.OCR_FRAME_INTERVAL, extra_info)]
    return {"score": fmean(score(reading, wanted) for reading in readings), "transcription": readings[-1]}


def read(picture: Image.Image, detect: bool = True) -> str:
    found = _engine()(picture, use_det=detect)
    return join_lines(zip(found.txts, found.scores, strict=True)) if getattr(found, "txts", None) else ""


def join_lines(lines: Iterable[tuple[str, float]]) -> str:
    return " ".join(text for text, confidence in lines if confidence > 0)


def score(transcription: str, wanted: str) -> float:
    """Flow-GRPO's rule, which takes spaces out of a transcription but leaves other white space in."""
    return texts.likeness(transcription.replace(" ", ""), wanted)


@cache
def _engine() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it as it is imported
    from rapidocr import RapidOCR

    return RapidOCR(params=_SETTINGS)
