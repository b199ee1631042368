"""The shape and scale of a crop. This is a separate module so that reading a model does not import Numba."""

from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

CROP_CHANNEL_COUNT = 4  # blue, green and red, each premultiplied by the fourth channel, alpha


@dataclass(frozen=True, slots=True)
class CropFormat:
    """The size, scale and color mode of the crops that a model takes. The seed's long axis is horizontal."""

    length_px: int
    width_px: int
    mm_per_px: float | None  # if None, each seed is scaled to fit the crop, which discards its size
    is_color: bool = True

    @property
    def shape(self) -> tuple[int, int, int]:
        """The array shape of one crop: rows, columns and channels."""
        return self.width_px, self.length_px, CROP_CHANNEL_COUNT

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: type, _handler: GetCoreSchemaHandler) -> CoreSchema:
        """Make pydantic read and write this class through `_CropFormatRecord`."""
        return core_schema.no_info_plain_validator_function(
            _parse_crop_format, serialization=core_schema.plain_serializer_function_ser_schema(_serialize_crop_format)
        )


class _CropFormatRecord(BaseModel):
    """The `crop` object of a model card. The field names are the stored keys, and must not change."""

    model_config = ConfigDict(extra="forbid")

    length_px: int
    width_px: int
    mm_per_px: float | None
    colour: bool = True


def _parse_crop_format(value: object) -> CropFormat:
    if isinstance(value, CropFormat):
        return value
    record = _CropFormatRecord.model_validate(value)
    return CropFormat(record.length_px, record.width_px, record.mm_per_px, record.colour)


def _serialize_crop_format(crop: CropFormat) -> dict[str, object]:
    record = _CropFormatRecord(
        length_px=crop.length_px, width_px=crop.width_px, mm_per_px=crop.mm_per_px, colour=crop.is_color
    )
    return record.model_dump()
