"""The images that a run shows to the model."""

from codemode.tools.images import Image

MAX_IMAGES = 20


class Album:
    def __init__(self) -> None:
        self.images: dict[bytes, Image] = {}
        self.left_out = 0

    def has_room_for(self, image: Image) -> bool:
        return len(self.images) < MAX_IMAGES or image.data in self.images

    def add(self, image: Image) -> None:
        if self.has_room_for(image):
            self.images[image.data] = image
        else:
            self.left_out += 1
