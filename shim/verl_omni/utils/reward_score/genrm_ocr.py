"""OCR by a vision-language judge."""

from covey.rewards.images.ocr_judge import compute_score as compute_score_ocr

__all__ = ["compute_score_ocr"]
