"""The kinds of activity map, and the limits on a measurement's frame count."""

from enum import Enum

MIN_FRAME_COUNT = 16
MAX_FRAME_COUNT = 20_000
DEFAULT_FRAME_COUNT = 512  # as in the paper
CHANNELS = ("blue", "green", "red")  # in OpenCV's order


class MapKind(str, Enum):
    """An algorithm that reduces a sequence of speckle frames to an activity map."""

    WGD = "wgd"
    GD = "gd"
    FUJII = "fujii"
    LSTCA = "lstca"

    @property
    def label(self) -> str:
        """The name to display."""
        return "Fujii" if self is MapKind.FUJII else self.name

    @property
    def is_in_grey_levels(self) -> bool:
        """Whether the map is in grey levels, and so scales with the illumination. The other kinds are ratios."""
        return self in (MapKind.WGD, MapKind.GD)


MapSpec = tuple[MapKind, int]
"""A map kind and the number of frames from which the map is computed."""


def list_map_specs(frame_count: int) -> list[MapSpec]:
    """Return every kind at `frame_count`, and at each smaller power of two from `MIN_FRAME_COUNT` up."""
    shorter_counts = [
        2**power for power in range(frame_count.bit_length()) if MIN_FRAME_COUNT <= 2**power < frame_count
    ]
    return [(kind, count) for kind in MapKind for count in (*shorter_counts, frame_count)]
