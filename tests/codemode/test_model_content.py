"""What goes to a model's API is always accepted by it."""

import io
import random

import PIL.Image
import pytest

from codemode import Image, ModelTool
from codemode.tools.image_headers import dimensions
from tests.codemode.pictures import PNG


def picture(width, height, format="png", mode="L", seed=None, **options):
    image = PIL.Image.new(mode, (width, height))
    if seed is not None:
        image.frombytes(random.Random(seed).randbytes(width * height))
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def kinds(reply):
    return [block["type"] for block in reply["content"]]


@pytest.mark.parametrize(
    "options",
    [
        {"format": "png"},
        {"format": "gif"},
        {"format": "jpeg"},
        {"format": "jpeg", "progressive": True, "comment": "a note"},
        {"format": "webp"},
        {"format": "webp", "lossless": True},
        {"format": "webp", "mode": "RGBA"},
    ],
    ids=str,
)
def test_the_size_of_each_format_is_read_and_a_cut_file_has_none(options):
    data = picture(301, 7, **options)
    assert dimensions(Image(data)) == (301, 7)
    assert not any(dimensions(Image(data[:length])) for length in (16, len(data) // 2, len(data) - 3))


def test_a_failure_that_is_flagged_holds_no_image(cm):
    reply = ModelTool.anthropic_result("a", cm.run_sync(f"image({PNG!r})\n1/0"))
    assert (
        reply["is_error"] and kinds(reply) == ["text"] and "No image is shown" in reply["content"][0]["text"]
    )


def test_an_image_past_a_limit_is_left_out_with_the_reason_and_the_others_are_shown(cm):
    pictures = [picture(10, 8001), picture(2000, 2000, seed=0, compress_level=0), PNG[:40], picture(10, 8000)]
    result = cm.run_sync("for one in pictures: image(one)", inputs={"pictures": pictures})
    text, images = ModelTool.content(result)
    assert [image.data for image in images] == pictures[3:] and len(result.images) == 4
    assert "1 is not shown: it is 10x8001" in text and "2 is not shown" in text and "cut short" in text
    assert kinds(ModelTool.anthropic_result("a", result)) == ["text", "image"]
    assert len(ModelTool.openai_responses_result("a", result)["output"]) == 2
    assert len(ModelTool.openai_messages({"a": result})[1]["content"]) == 1


def test_the_images_of_one_result_are_bounded_together(cm):
    result = cm.run_sync("1")
    result.images = [Image(picture(1800, 1800, seed=seed, compress_level=0)) for seed in range(5)]
    text, images = ModelTool.content(result)
    assert len(images) == 3 and "5 is not shown" in text


@pytest.mark.parametrize("script", ["print(' ')", "print()", "' '", "''", "print('\\t\\n')"])
def test_no_text_block_is_blank(cm, script):
    assert ModelTool.anthropic_result("a", cm.run_sync(script))["content"][0]["text"].strip()


@pytest.mark.parametrize(
    "script", ["tools.shot()", "print(tools.shot())", "image(tools.shot())", "tools.shot()[1]['data']"]
)
def test_a_tools_picture_is_shown_as_a_picture_and_never_as_base64(cm, script):
    image = Image(picture(100, 100, seed=1))

    def shot():
        return ["Here it is", image]

    result = cm.run_sync(script, tools=[shot])
    assert result.ok and [one.data for one in result.images] == [image.data] and len(result.text) < 200


def test_other_long_base64_is_left_out_only_if_it_is_a_picture_or_a_blob(cm):
    def text(value):
        return cm.run_sync("value", inputs={"value": value}).text

    assert "pass a picture to image()" in text(Image(picture(100, 100, seed=1)).base64)
    assert text({"blob": "QUJD" * 500}) == '{"blob": "<2,000 characters of base64>"}'
    assert text("QUJD" * 500) == "QUJD" * 500
