"""The options of a run that come as JSON, in a line of a batch or the body of a request."""

from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from codemode.runtime.engine import RunOptions
from codemode.runtime.limits import Limits

if TYPE_CHECKING:
    JsonLimits = Any
else:
    JsonLimits = msgspec.defstruct(
        "Limits", [(field.name, field.type, None) for field in fields(Limits)], forbid_unknown_fields=True
    )

Base64 = Annotated[str, msgspec.Meta(extra_json_schema={"contentEncoding": "base64"})]


def decode_file(name: str, text: str) -> bytes:
    """The `base64` command and MIME libraries wrap their lines, so line ends are passed over."""
    try:
        return msgspec.convert(text.replace("\n", "").replace("\r", ""), bytes)
    except ValueError:
        raise ValueError(
            f"the file {name!r:.200} is not base64; encode it with the standard alphabet and its padding"
        ) from None


class JsonOptions(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A base for structs that have the script too."""

    files: dict[str, Base64] | None = None
    stdin: str | None = None
    limits: JsonLimits | None = None

    def run_options(self, ceiling: Limits, only_named: bool = False) -> RunOptions:
        """Keyword arguments for `run`. No limit is raised past `ceiling`, and null leaves one as it is.

        With `only_named`, a limit that `ceiling` has merely by default may be raised.

        Raises ValueError for a bad limit or bad base64. `run` raises `BadInput` for other bad files.
        """
        options = RunOptions()
        if self.files:
            options["files"] = {name: decode_file(name, text) for name, text in self.files.items()}
        if self.stdin is not None:
            options["stdin"] = self.stdin
        if self.limits:
            asked = {k: v for k, v in msgspec.structs.asdict(self.limits).items() if v is not None}
            lowered = ceiling.lowered(**asked)
            asked |= {
                name: getattr(lowered, name) for name in asked if name in ceiling.named or not only_named
            }
            options["limits"] = Limits(**asked)
        return options
