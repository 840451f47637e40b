"""From a row with images, videos or sounds to token ids and the processor's tensors."""

import asyncio
import base64
import http.server
import io
import pickle
import subprocess
import threading
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from imageio_ffmpeg import get_ffmpeg_exe
from PIL import Image
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor, smart_resize

import tiny
import tiny_vision
from covey import assemble
from covey.data import media_items
from covey.data.media import KINDS, attach_media
from covey.data.media_decoding import decode_audio, decode_image, decode_video
from covey.errors import UserError
from covey.recipe import load_recipe
from covey.recipe.media import MediaSettings
from covey.text import models
from covey.text.processor import load_processor
from covey.text.prompts import load_prompt
from covey.text.tokenizer import Tokenizer
from covey.types import Row
from tiny_vision import FAMILIES, picture, sound

OMNI = "qwen3_omni_moe"
EVERYTHING = frozenset(KINDS)
IMAGES = frozenset({"image"})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return lambda family: (
        str(folder / family) if (folder / family).exists() else tiny_vision.save_model(folder / family, family)
    )


def recipe_for(path, **sections):
    return load_recipe(
        {"model": {"path": path, **sections.pop("model", {})}, "data": {"task": "lookup"}, **sections}, []
    )


def tokenizer_for(path, kinds=IMAGES, model=None, **options):
    recipe = recipe_for(path, model=model or {}, media={"processor_options": options})
    return Tokenizer(recipe, models.load_config(models.Source.of_policy(recipe)), kinds)


def make_row(prompt, place="train.jsonl, line 3", allow_urls=False, **record):
    messages = [{"role": "user", "content": prompt}]
    messages, media = attach_media(place, record, messages, MediaSettings(allow_urls=allow_urls))
    return Row(place, messages, "tiny", None, {}, media=media)


def load_model(path, family):
    thinker = transformers.Qwen3OmniMoeThinkerForConditionalGeneration
    kind = thinker if family == OMNI else transformers.AutoModelForImageTextToText
    model, report = kind.from_pretrained(path, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def only_item(kind, given, **options):
    (medium,) = make_row(f"<{kind}>", **{f"{kind}s": [given]}, **options).media
    return medium.source


def stored(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def ffmpeg(options, path, content=None):
    subprocess.run([get_ffmpeg_exe(), "-v", "error", *options.split(), str(path)], input=content, check=True)
    return str(path)


def opened(content):
    return Image.open(io.BytesIO(content))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_model_takes_what_is_processed_and_sees_the_images(family, saved):
    path, tokenizer = saved(family), tokenizer_for(saved(family))
    model = load_model(path, family)
    rows = [make_row("is <image> like <image>?", images=[picture(64, 32), picture(48, 80, seed)]) for seed in (1, 2)]
    first, second = (tokenizer.process(row) for row in rows)
    ids, plain, _ = tokenizer.encode_prompts([rows[0], make_row("what is 2?"), rows[1]])

    assert ids == first["input_ids"][0].tolist() == second["input_ids"][0].tolist()
    expected = {"idefics3": 4 * (3 + 5), "llava": 2 * 16, "gemma3": 2 * 4}.get(family, 4 * 2 + 3 * 5)
    assert sum(token in tokenizer.placeholders for token in ids) == expected
    assert "what is 2?" in tokenizer.decode_prompt(plain)
    assert ids.count(tokenizer.library.bos_token_id) == plain.count(tokenizer.library.bos_token_id)
    assert ids.count(tokenizer.library.bos_token_id) == (family not in tiny_vision.QWENS)
    with torch.no_grad():
        assert (model(**first).logits[0, -1] - model(**second).logits[0, -1]).abs().max() > 0.02


def test_a_prompt_is_its_template_with_each_mark_expanded(saved):
    tokenizer = tokenizer_for(saved("qwen2_5_vl"))
    row = make_row("a<image>b", images=[picture(32, 48)])
    (ids,) = tokenizer.encode_prompts([row])
    image = f"<|vision_start|>{'<|image_pad|>' * 6}<|vision_end|>"
    turn = f"<|im_start|>user\na{image}b<|im_end|>\n"
    assert tokenizer.decode_prompt(ids, verbatim=True) == f"{turn}<|im_start|>assistant\n"
    (ids,) = tokenizer.encode_prompts([replace(row, template_options={"add_generation_prompt": False})])
    assert tokenizer.decode_prompt(ids, verbatim=True) == turn


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("idefics3", "<|im_start|>User: hello<end_of_utterance>\nAssistant:"),
        ("llava", "<s>USER: hello ASSISTANT:"),
        ("gemma3", "<bos><start_of_turn>user\nhello<end_of_turn>\n<start_of_turn>model\n"),
        (OMNI, "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"),
    ],
)
def test_a_vision_model_renders_plain_text_and_keeps_its_processor(family, expected, saved, tmp_path):
    tokenizer = tokenizer_for(saved(family), kinds=frozenset())
    (ids,) = tokenizer.encode_prompts([make_row("hello")])
    assert tokenizer.decode_prompt(ids, verbatim=True) == expected
    assert not tokenizer.placeholders

    tokenizer.save(tmp_path)
    config, row = transformers.AutoConfig.from_pretrained(saved(family)), make_row("<image>?", images=picture(40, 60))
    processor, template = load_processor(str(tmp_path), config, trust_remote_code=False)
    again = processor.process(template.render(row.messages, add_generation_prompt=True), [opened(picture(40, 60))])
    torch.testing.assert_close(again, tokenizer_for(saved(family)).process(row))


@pytest.mark.parametrize(("family", "options"), [("llava", {}), ("gemma3", {"image_mean": [0.1, 0.2, 0.3]})])
def test_transformers_loads_a_saved_processor_and_agrees(family, options, saved, tmp_path):
    tokenizer, row = tokenizer_for(saved(family), **options), make_row("<image>what?", images=[picture(50, 70)])
    tokenizer.save(tmp_path)
    content = [{"type": "image", "image": opened(picture(50, 70))}, {"type": "text", "text": "what?"}]
    theirs = transformers.AutoProcessor.from_pretrained(tmp_path).apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    torch.testing.assert_close(tokenizer.process(row), dict(theirs))


def test_every_form_of_an_image_gives_the_same_pixels(tmp_path, monkeypatch):
    content = picture(12, 8)
    text, beside, here = base64.b64encode(content).decode(), tmp_path / "data, 1" / "a b.png", tmp_path / "here.png"
    beside.parent.mkdir()
    beside.write_bytes(content), here.write_bytes(content)
    monkeypatch.chdir(tmp_path)
    forms = [content, {"bytes": content, "path": "gone.png"}, {"bytes": None, "path": "a b.png"}, {"bytes": text}]
    forms += ["here.png", "a b.png", beside, beside.as_uri(), f"data:image/png;base64,{text}"]
    forms += [{"image": "here.png"}, {"image": {"bytes": content}}, opened(content), np.asarray(opened(content))]
    parts = [{"type": "image", "image": form} for form in forms]
    parts += [{"type": "image", "bytes": content}, {"type": "image_url", "image_url": {"url": "here.png"}}]
    place = f"{beside.parent / 'train.jsonl'}, line 1"
    rows = [make_row("<image>" * len(forms), place, images=forms), make_row(parts, place)]
    monkeypatch.chdir("/")

    for row, count in zip(pickle.loads(pickle.dumps(rows)), (len(forms), len(parts)), strict=True):
        assert row.messages[0]["content"] == [{"type": "image"}] * count
        assert [decode_image(medium.source).tobytes() for medium in row.media] == [opened(content).tobytes()] * count
    assert "image" in parts[0]  # the user's own messages are left as they were


def test_marks_and_parts_take_their_items_in_order():
    blank = dict.fromkeys(("text", "image"))  # as Parquet fills them in
    parts = [{**blank, "type": "image"}, {**blank, "type": "text", "text": "<audio>a<image><video>"}]
    row = make_row([*parts, {"type": "image", "image": b"3"}], images=[b"1", b"2"], audios=[b"4"])
    assert [(medium.kind, medium.source.content) for medium in row.media] == [
        ("image", b"1"),
        ("audio", b"4"),
        ("image", b"2"),
        ("image", b"3"),
    ]
    image, text = {"type": "image"}, {"type": "text"}
    expected = [image, {"type": "audio"}, {**text, "text": "a"}, image, {**text, "text": "<video>"}, image]
    assert row.messages[0]["content"] == expected
    assert len(make_row("<image_1> or <image_2>", images=[b"1", b"2"]).media) == 2
    assert len(make_row([{"type": "image", "image": b"1"}], images=[b"1"]).media) == 1
    assert make_row("what does <video> do in HTML?").messages[0]["content"] == "what does <video> do in HTML?"


def test_an_image_is_seen_as_a_viewer_shows_it():
    def seen(given):
        return np.asarray(decode_image(only_item("image", given))).tolist()

    red, blue, white = [255, 0, 0], [0, 0, 255], [255, 255, 255]
    pair, exif = Image.fromarray(np.array([[red, blue]], np.uint8)), Image.Exif()
    exif[0x0112] = 6  # a quarter turn to the right
    assert seen(stored(pair, exif=exif)) == seen(opened(stored(pair, exif=exif))) == [[red], [blue]]
    clear = Image.fromarray(np.array([[[0, 0, 0, 0], [*red, 255]]], np.uint8))
    assert seen(stored(clear)) == seen(clear) == [[white, red]]
    palette = Image.frombytes("P", (2, 1), bytes([0, 1]))
    palette.putpalette([*red, *blue])
    assert seen(stored(palette, "GIF", transparency=0)) == [[white, blue]]
    assert seen(stored(Image.fromarray(np.array([[0x4000]], np.uint16)))) == [[[64] * 3]]
    assert seen(pair.convert("CMYK")) == [[red, blue]]


@pytest.mark.parametrize(
    ("prompt", "record", "message"),
    [
        ("<image><image>", {"images": [picture(8, 8)]}, "has 2 <image> marks, but 'images' holds 1"),
        ("what?", {"images": [picture(8, 8)]}, "has 0 <image> marks, but 'images' holds 1"),
        ([{"type": "image"}], {}, "has 1 <image> mark, but 'images' holds 0"),
        ("<image>", {"picture": picture(8, 8)}, "has an <image> mark, but no image for it"),
        ("<image_1>", {"picture": picture(8, 8)}, "has an <image> mark, but no image for it"),
        ("<image_2><image_1>", {"images": [b"", b""]}, r"are numbered \[2, 1\]"),
        ("<image><image>", {"images": [picture(8, 8), picture(64, 64)[:200]]}, "image 2 cannot be decoded"),
        ("<image>", {"images": [b"<html>"]}, "image 1 cannot be decoded: it is in no known format"),
        ("<image>", {"images": ["absent.png"]}, "image 1 names 'absent.png', which is not a file"),
        ("<image>", {"images": ["x" * 5000]}, "which is not a file"),
        ("<image>", {"images": [None]}, "image 1 should be a path"),
        ("<image>", {"images": [{"bytes": None, "path": None}]}, "image 1 has no content"),
        ("<image>", {"images": ["data:image/png;base64,%"]}, "should be in base64"),
        ("<image>", {"images": [{"bytes": b"", "max_pixel": 9}]}, "has 'max_pixel', which covey does not know"),
        ("<image>", {"images": [{"bytes": b"", "max_pixels": "9"}]}, "should be a positive number"),
        ("<image>", {"images": ["http://a:b@127.0.0.1/x.png?key=c"]}, r"at http://127.0.0.1/x.png\. .*allow_urls"),
        ("<image>", {"images": [picture(900, 2)]}, "processor failed: absolute aspect ratio"),
        ("<image> <|image_pad|>", {"images": [picture(8, 8)]}, r"the text spells <\|image_pad\|>"),
        ("no image, but <|video_pad|>", {}, r"the text spells <\|video_pad\|>"),
        ("<audio>", {"audios": [sound(0.1)]}, "has audio input, but covey can give .* only text and image and video"),
        ("<audio>", {"audios": [[0.1, 0.2]]}, "audio 1 has no rate"),
        ("<video>", {"videos": [b"not a video"]}, "video 1 cannot be decoded: ffmpeg says"),
        ("<video>", {"videos": [[]]}, "video 1 should be a path"),
        ("<video>", {"videos": [{"video": [picture(8, 8)], "video_start": 5}]}, "no frame between"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named(prompt, record, message, saved):
    with pytest.raises(UserError, match=f"^train.jsonl, line 3.*{message}"):
        list(tokenizer_for(saved("qwen2_5_vl")).encode_prompts([make_row("fine"), make_row(prompt, **record)]))


def test_a_template_that_drops_an_image_is_refused(saved):
    tokenizer = tokenizer_for(saved("qwen3_vl"), model={"chat_template": "{{ messages[0].content[-1].text }}"})
    with pytest.raises(UserError, match=r"line 3: the chat template wrote <\|image_pad\|> 0 times, for 1"):
        tokenizer.process(make_row("<image>what?", images=[picture(32, 32)]))


def test_a_mark_with_no_column_is_pointed_out_to_a_model_that_can_see(saved, caplog):
    tokenizer = tokenizer_for(saved("gemma3"), kinds=frozenset())
    (ids,) = tokenizer.encode_prompts([make_row("<image>what?", image="a.png")])
    assert "<image>what?" in tokenizer.decode_prompt(ids)
    assert "line 3 has an <image> mark, but no image for it" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model", "row 1 has image input"),
        ("image", "row 2: image 1 cannot be decoded"),
        ("length", "row 1: the prompt has .* tokens"),
    ],
)
def test_faults_are_found_at_start_up(change, message, saved, tmp_path):
    recipe = tiny_vision.make_recipe(tmp_path, "qwen3_vl", saved("qwen3_vl"))
    if change == "model":
        recipe["model"] = tiny.save_checkpoint(tmp_path, tiny.make_model())
    elif change == "image":
        tiny_vision.write_rows(tmp_path / "train.parquet", ["<image>"] * 4, [[picture(8, 8)], *[[b"?"]] * 3])
    else:
        recipe["data"] |= {"max_prompt_length": 30, "overlong": "left"}
    with pytest.raises(UserError, match=message), assemble.prepare(load_recipe(recipe, [])):
        pass


def test_a_file_that_changes_during_the_run_is_named(saved, tmp_path):
    (path := tmp_path / "a.png").write_bytes(picture(32, 32))
    tokenizer, row = tokenizer_for(saved("qwen3_vl")), make_row("<image>", images=[str(path)])
    row = replace(row, prompt_ids=torch.tensor(*tokenizer.encode_prompts([row])))
    path.write_bytes(picture(64, 64))
    with pytest.raises(UserError, match="line 3 no longer gives the tokens"):
        asyncio.run(load_prompt(row, tokenizer, None, 512))
    path.unlink()
    with pytest.raises(UserError, match="line 3: image 1 cannot be read"):
        asyncio.run(load_prompt(row, tokenizer, None, 512))


@pytest.fixture
def server():
    """On the loopback interface. Its picture is another one each time."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(404 if self.path == "/absent" else 200)
            self.end_headers()
            with suppress(ConnectionError):
                for _ in range(20 if self.path == "/slow" else 0):
                    self.wfile.write(b"x")
                    time.sleep(0.05)
                self.wfile.write(bytes(10**5) if self.path == "/large" else picture(32, 32, seed=len(requests)))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{listener.server_port}", requests
        listener.shutdown()


def test_an_address_is_fetched_once_and_within_limits(server, saved, monkeypatch):
    (url, requests), tokenizer = server, tokenizer_for(saved("qwen3_vl"))
    row = make_row("<image>", images=[{"image": f"{url}/a.png"}], allow_urls=True)
    assert not requests
    list(tokenizer.encode_prompts([row]))
    first = tokenizer.process(make_row("<image>", images=[picture(32, 32, seed=1)]))
    torch.testing.assert_close(tokenizer.process(pickle.loads(pickle.dumps(row))), first)
    assert requests == ["/a.png"]

    monkeypatch.setattr(media_items, "DOWNLOAD_BYTES", 10**4)
    for name, message in (("absent", "answered 404"), ("large", "over 10,000 bytes"), ("slow", "took over|timed out")):
        monkeypatch.setattr(media_items, "DOWNLOAD_SECONDS", 0.3 if name == "slow" else 30)
        with pytest.raises(UserError, match=f"line 3: image 1 could not be fetched.*({message})"):
            tokenizer.process(make_row("<image>", images=[f"{url}/{name}"], allow_urls=True))


@pytest.mark.parametrize(
    ("family", "options", "item", "num_tokens"),
    [
        ("qwen2_5_vl", {}, {}, 8 * 4),
        ("qwen2_5_vl", {"max_pixels": 64 * 32}, {}, 4 * 2),
        ("qwen3_vl", {"max_pixels": 32 * 16}, {}, 2 * 1),  # below the model's own least
        ("qwen3_vl", {"images_kwargs": {"min_pixels": 256 * 128}}, {}, 16 * 8),
        ("qwen3_vl", {"videos_kwargs": {"max_pixels": 256}}, {}, 8 * 4),
        ("qwen3_vl", {}, {"max_pixels": 64 * 32}, 4 * 2),
        ("qwen3_vl", {}, {"resized_width": 32, "resized_height": 48}, 2 * 3),
        (OMNI, {"max_pixels": 64 * 32, "sampling_rate": 16000}, {}, 4 * 2),
        ("idefics3", {"do_image_splitting": False}, {}, 4),
        ("idefics3", {"do_image_splitting": False, "max_image_size": {"longest_edge": 16}}, {}, 1),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 32}, {}, 3 * 4),
    ],
)
def test_options_take_effect_and_are_saved(family, options, item, num_tokens, saved, tmp_path):
    tokenizer = tokenizer_for(saved(family), **options)
    row = make_row("<image>", images=[{"bytes": picture(128, 64), **item}])
    processed = tokenizer.process(row)
    assert sum(token in tokenizer.placeholders for token in processed["input_ids"][0].tolist()) == num_tokens
    load_model(saved(family), family)(**processed)
    if family != "gemma3":  # its processor overrules its files
        tokenizer.save(tmp_path)
        again = tokenizer_for(saved(family), model={"tokenizer": str(tmp_path)})
        torch.testing.assert_close(again.process(row), processed)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("idefics3", {"max_pixels": 1000}, "has max_pixels, which would have no effect.*do_image_splitting"),
        ("idefics3", {"image_seq_len": 9}, "makes 4 tokens of a tile of 32"),
        ("idefics3", {"max_image_size": {"longest_edge": 20}}, "a multiple of 16"),
        ("llava", {"size": {"shortest_edge": 64}}, "has size"),
        ("qwen3_vl", {"patch_size": 14}, "has patch_size"),
        ("qwen3_vl", {"crop_size": 14}, "has crop_size"),
        ("qwen3_vl", {"images_kwargs": {"fps": 1}}, "images_kwargs has fps"),
        ("qwen3_vl", {"min_pixels": 2000, "max_pixels": 1000}, "above max_pixels"),
        ("qwen3_vl", {"max_pixels": "many"}, "a positive number"),
        (OMNI, {"sampling_rate": 8000}, "hears at 16000"),
        (OMNI, {"use_audio_in_video": True}, "has use_audio_in_video"),
    ],
)
def test_an_option_that_would_not_be_obeyed_is_refused(family, options, message, saved):
    with pytest.raises(UserError, match=f"media.processor_options.*{message}"):
        tokenizer_for(saved(family), **options)


def test_threads_get_what_one_would(saved):
    tokenizer = tokenizer_for(saved("idefics3"))
    rows = [make_row(f"<image>{index}", images=[picture(16 + 4 * index, 48, index)]) for index in range(24)]
    with ThreadPoolExecutor(8) as threads:
        torch.testing.assert_close(list(threads.map(tokenizer.process, rows)), list(map(tokenizer.process, rows)))


@pytest.mark.parametrize(("width", "height", "count"), [(64, 32, 3), (200, 130, 8), (18, 20, 2)])
def test_frames_are_sized_and_cut_as_the_library_would(width, height, count, saved):
    """Its class cannot run whole without torchvision, but these two steps of it can."""
    frames = [picture(width, height, seed) for seed in range(count)]
    processed = tokenizer_for(saved("qwen3_vl"), EVERYTHING).process(make_row("<video>", videos=[frames]))

    size = smart_resize(count, height, width, 2, 16, 32 * 32, 4 * 128 * 128)
    pixels = np.stack([opened(frame).resize(size[::-1], Image.Resampling.BICUBIC) for frame in frames])
    video = torch.tensor(pixels).permute(0, 3, 1, 2).contiguous()[None] / 127.5 - 1
    patches, *grid = Qwen3VLVideoProcessor.patchify(None, video, 8, 2, 2)
    assert processed["video_grid_thw"].tolist() == [grid]
    torch.testing.assert_close(processed["pixel_values_videos"], patches[0])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", OMNI])
def test_each_video_keeps_its_own_time(family, saved):
    tokenizer, model = tokenizer_for(saved(family), EVERYTHING), load_model(saved(family), family)
    quick = tiny_vision.video(32, 48, 2, fps=4)
    rows = [
        make_row("<video><image><video>", videos=[tiny_vision.video(32, 32, 4, seed, fps=0.5), quick], images=[image])
        for seed in (0, 9)
        for image in [picture(32, 32)]
    ]
    first, second = map(tokenizer.process, rows)
    assert first["video_grid_thw"].tolist() == [[2, 4, 4], [1, 6, 4]]
    if family == "qwen3_vl":
        text = tokenizer.decode_prompt(first["input_ids"][0].tolist())
        assert "<1.0 seconds><5.0 seconds><0.1 seconds>" in text
    else:
        assert first["video_second_per_grid" if family == OMNI else "second_per_grid_ts"].tolist() == [4, 0.5]
    with torch.no_grad():
        assert (model(**first).logits[0, -1] - model(**second).logits[0, -1]).abs().max() > 0.02


def test_a_video_file_is_sampled_evenly(tmp_path, saved):
    greys = np.arange(60, dtype=np.uint8).repeat(32 * 48 * 3) * 4  # six seconds, in which frame n has the grey 4n
    source = "-f rawvideo -pix_fmt rgb24 -s 48x32 -r 10 -i - -crf 1 -pix_fmt yuv420p"
    path = ffmpeg(source, tmp_path / "a: b.mp4", greys.tobytes())
    cases = [
        (path, {}, [0, 5, 10, 16, 21, 26, 32, 37, 42, 48, 53, 59]),
        ((tmp_path / "a: b.mp4").read_bytes(), {"max_frames": 5}, [0, 19, 39, 59]),
        (path, {"fps": 100}, list(range(60))),
        (path, {"video_start": 1, "video_end": 2, "fps": 1}, [10, 13, 16, 20]),
        (path, {"video_start": 3, "nframes": 1}, [30]),
    ]
    for given, options, indices in cases:
        clip = decode_video(only_item("video", given), options, multiple=2)
        assert (clip.indices, clip.fps, clip.frames[0].size) == (indices, 10, (48, 32))
        assert [round(np.mean(frame) / 4) for frame in clip.frames] == indices

    size = {"shortest_edge": 256, "longest_edge": 32 * 16}
    tokenizer = tokenizer_for(saved(OMNI), EVERYTHING, videos_kwargs={"size": size, "fps": 1})
    processed = tokenizer.process(make_row("<video>", videos=[path]))
    assert processed["video_grid_thw"].tolist() == [[3, 2, 2]]
    assert processed["video_second_per_grid"].tolist() == [2]


def test_every_form_of_a_sound_gives_the_same_samples(tmp_path):
    def tone(rate, pitch=440):
        return 0.5 * np.sin(2 * np.pi * pitch * np.arange(rate // 2) / rate)

    def as_wave(width, frames):
        with wave.open(file := io.BytesIO(), "wb") as writer:
            writer.setparams((1, width, 16000, 0, "NONE", ""))
            writer.writeframes(frames.tobytes())
        return file.getvalue()

    forms = [sound(0.5), sound(0.5, rate=44100), sound(0.5, rate=8000), (tone(22050), 22050)]
    forms += [as_wave(1, np.round(tone(16000) * 128 + 128).astype(np.uint8))]
    forms += [{"array": (tone(48000) + tone(48000, 11000)).tolist(), "sampling_rate": 48000, "path": "a.wav"}]
    forms += [{"array": np.stack([2 * tone(16000), 0 * tone(16000)]), "sampling_rate": 16000}]
    forms += [((tone(16000) * 2**15).astype(np.int16), 16000)]
    for name, options in (("a.flac", ""), ("b.wav", "-c:a pcm_f32le"), ("c.wav", "-c:a pcm_s24le")):
        forms += [ffmpeg(f"-i - -af pan=stereo|c0=c0|c1=c0 {options}", tmp_path / name, sound(0.5, rate=32000))]
    for form in forms:
        samples = decode_audio(only_item("audio", form), 16000)
        assert (samples.dtype, len(samples)) == (np.float32, 8000)
        np.testing.assert_allclose(samples[200:-200], tone(16000)[200:-200], atol=5e-3)


def test_the_omni_model_hears(saved):
    tokenizer, model = tokenizer_for(saved(OMNI), EVERYTHING), load_model(saved(OMNI), OMNI)
    rows = [make_row("<audio>or<audio>", audios=[sound(1.4, pitch), sound(0.4, rate=8000)]) for pitch in (200, 3000)]
    first, second = map(tokenizer.process, rows)
    with pytest.raises(UserError, match=r"line 3: the text spells <\|audio_start\|>"):
        tokenizer.process(make_row("<|audio_start|><audio>", audios=[sound(1)]))
    assert first["feature_attention_mask"].sum(1).tolist() == [140, 100]  # the short one is padded to a whole chunk
    assert (first["input_ids"] == model.config.audio_token_id).sum() == (13 + 5) + 13
    with torch.no_grad():
        assert (model(**first).logits[0, -1] - model(**second).logits[0, -1]).abs().max() > 0.02


@pytest.mark.slow
def test_the_real_smolvlm_gets_the_tokens_that_its_tiles_make():
    size = {"longest_edge": 256}
    options = {"do_image_splitting": False, "size": size, "max_image_size": size}
    tokenizer = tokenizer_for("HuggingFaceTB/SmolVLM-256M-Instruct", **options)
    processed = tokenizer.process(make_row("<image>What?", images=[picture(128, 96)]))
    image = f"<fake_token_around_image><global-img>{'<image>' * 16}<fake_token_around_image>"
    text = tokenizer.decode_prompt(processed["input_ids"][0].tolist(), verbatim=True)
    assert text == f"<|im_start|>User:{image}What?<end_of_utterance>\nAssistant:"
    assert processed["pixel_values"].shape == (1, 1, 3, 256, 256)
