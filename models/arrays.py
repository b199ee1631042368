"""Type aliases for the arrays that modules exchange."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
ImageArray = NDArray[Any]
"""A uint8 array of shape (rows, columns, channels). One channel is gray; three are blue, green and red."""
