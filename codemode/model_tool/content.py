"""A result as the text and the images that every model API accepts.

One bad block fails the whole request, and every later one too, since it stays in the history.
"""

from codemode.runtime.rendering import list_calls
from codemode.runtime.result import Result
from codemode.tools.image_headers import dimensions
from codemode.tools.images import Image

# The strictest among Anthropic's API, the clouds that serve it, and OpenAI's. Sizes are after base64.
_MAX_SIDE = 8000
_MAX_IMAGE = 5_000_000
_MAX_TOGETHER = 16_000_000  # half of a whole request


def content_of(result: Result, *, is_flagged: bool = True) -> tuple[str, list[Image]]:
    """The text says which images are left out, and why.

    `is_flagged` is whether the API is told of a failure by a flag. Such a reply may hold only text.
    """
    notes, images, room = [], [], _MAX_TOGETHER
    if result.images and is_flagged and not result.ok:
        notes.append("No image is shown, because the script failed. Show them from one that succeeds.")
    else:
        for number, image in enumerate(result.images, 1):
            if fault := _fault_of(image, room):
                notes.append(f"Image {number} is not shown: {fault}.")
            else:
                images.append(image)
                room -= _encoded_size(image)
    text = result.text if result.text.strip() else "The script's output is blank."
    return "\n\n".join([text, *notes]), images


def _fault_of(image: Image, room: int) -> str | None:
    if not (size := dimensions(image)):
        return "it is cut short or damaged"
    if max(size) > _MAX_SIDE:
        return (
            f"it is {size[0]}x{size[1]} pixels, and a side is at most {_MAX_SIDE}. Crop it or scale it down"
        )
    if _encoded_size(image) > _MAX_IMAGE:
        return f"it is {len(image.data):,} bytes, and the most is {_MAX_IMAGE * 3 // 4:,}. Scale it down"
    return "the images before it took all the room" if _encoded_size(image) > room else None


def _encoded_size(image: Image) -> int:
    return (len(image.data) + 2) // 3 * 4


def remarks_on(result: Result) -> str:
    """What a run's value and output leave unsaid: work that was dropped, refused or left in doubt."""
    return "\n\n".join(filter(None, (list_calls(result), *result.notes)))
