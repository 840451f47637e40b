"""`covey data ocr`, at the path and with the flags of VeRL-Omni's script."""

from covey.data import script

if __name__ == "__main__":
    script.ocr_main("qwen_image")
