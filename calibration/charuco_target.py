"""The ChArUco calibration target: its layout for a machine, its PDF, and its detection in an image."""

import zlib
from dataclasses import dataclass

import cv2
import numpy as np

from seedline.edge.settings.devices import ValveSettings
from seedline.models.arrays import Array, ImageArray

CELLS_PER_SQUARE = 8  # along one side of a square; its marker covers the middle six
_SQUARE_SIZES_MM = (2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50)
_SQUARES_PER_BAR_WIDTH = 16
_MAX_SQUARES_PER_SIDE = 43  # the dictionary has 1,000 markers
_PAPER_SIZES_MM = {"A4": (297, 210), "A3": (420, 297), "A2": (594, 420), "A1": (841, 594), "A0": (1189, 841)}
_MARGINS_MM = (47, 50)  # these margins make the A4 page fit on Letter paper too
_POINTS_PER_MM = 72 / 25.4


@dataclass(frozen=True, slots=True)
class CharucoTarget:
    """The layout of a ChArUco board, a chessboard with a coded marker in each white square."""

    square_mm: int
    columns: int
    rows: int
    paper: str

    @classmethod
    def from_valve_settings(cls, valves: ValveSettings) -> "CharucoTarget":
        """Return a target sized for the valve bar.

        Even an uncalibrated profile has the bar's width, and the field of view is about as wide.
        """
        bar_mm = valves.valves * valves.pitch_mm
        square_mm = min(_SQUARE_SIZES_MM, key=lambda size: abs(size - bar_mm / _SQUARES_PER_BAR_WIDTH))
        paper = next((name for name, size in _PAPER_SIZES_MM.items() if size[0] - _MARGINS_MM[0] >= bar_mm), "A0")
        columns, rows = (
            min((side - margin) // square_mm, _MAX_SQUARES_PER_SIDE)
            for side, margin in zip(_PAPER_SIZES_MM[paper], _MARGINS_MM, strict=True)
        )
        odd_rows = rows if rows % 2 else rows - 1  # OpenCV versions generate different boards for an even row count
        return cls(square_mm, columns, odd_rows, paper)

    @property
    def length_mm(self) -> int:
        """The length of the pattern, and of the reference line printed below it."""
        return self.columns * self.square_mm

    def render_cells(self) -> ImageArray:
        """Return the pattern as an image with one pixel per cell."""
        return np.asarray(
            self._create_board().generateImage((self.columns * CELLS_PER_SQUARE, self.rows * CELLS_PER_SQUARE))
        )

    def detect_corners(self, image: ImageArray) -> tuple[Array, Array]:
        """Return the detected corners as complex `x + y * 1j`: in image pixels, and in millimetres on the target."""
        grey = image.mean(axis=2).round().astype(np.uint8)
        zoom = 2 if max(grey.shape) < 1000 else 1  # the detector misses markers that are only a few pixels wide
        upscaled = cv2.resize(grey, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
        board = self._create_board()
        options = cv2.aruco.CharucoParameters()
        options.minMarkers = 1
        corners, ids, *_ = cv2.aruco.CharucoDetector(board, options).detectBoard(upscaled)
        if ids is None or len(ids) < 2:
            return np.empty(0, complex), np.empty(0, complex)
        board_points_mm = np.asarray(board.getChessboardCorners())[ids.ravel().astype(int), :2] @ (1, 1j)
        image_points = corners.reshape(-1, 2) @ (1, 1j)
        cell_px = (
            np.median(np.abs(np.diff(image_points) / np.diff(board_points_mm))) * self.square_mm / CELLS_PER_SQUARE
        )
        radius_px = max(int(cell_px), 2)
        stop_criteria = (cv2.TERM_CRITERIA_EPS | cv2.TERM_CRITERIA_COUNT, 40, 0.005)
        refined = cv2.cornerSubPix(upscaled, corners.reshape(-1, 1, 2), (radius_px, radius_px), (-1, -1), stop_criteria)
        return (refined.reshape(-1, 2) + 0.5) @ (1, 1j) / zoom, board_points_mm

    def render_pdf(self) -> bytes:
        """Return a one-page PDF of the target at its exact size."""
        (width, height) = _PAPER_SIZES_MM[self.paper]
        cell_mm = self.square_mm / CELLS_PER_SQUARE
        left = (width - self.length_mm) / 2
        top = (height + self.rows * self.square_mm) / 2 + 4
        operators = [f"{_POINTS_PER_MM:.6f} 0 0 {_POINTS_PER_MM:.6f} 0 0 cm"]
        for row, cells in enumerate(self.render_cells()):
            for start, end in np.flatnonzero(np.diff(np.pad(cells == 0, 1))).reshape(-1, 2):
                operators.append(
                    f"{left + start * cell_mm} {top - (row + 1) * cell_mm} {(end - start) * cell_mm} {cell_mm} re"
                )
        line_y = top - self.rows * self.square_mm - 8
        operators += [f"{x} {line_y - 2} 0.2 4 re" for x in (left - 0.1, left + self.length_mm - 0.1)]
        operators += [f"{left} {line_y - 0.1} {self.length_mm} 0.2 re", "f"]
        caption = f"Seedline target, {self.square_mm} mm squares. Print at 100%: the line is {self.length_mm} mm long."
        operators.append(f"BT /Words 3 Tf {left + 2} {line_y - 6} Td ({caption}) Tj ET")
        content_stream = zlib.compress("\n".join(operators).encode())
        return _assemble_pdf(
            b"<</Type/Catalog/Pages 2 0 R/ViewerPreferences<</PrintScaling/None>>>>",
            b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 %.2f %.2f]/Contents 4 0 R/Resources<</Font<</Words 5 0 R>>>>>>"
            % (width * _POINTS_PER_MM, height * _POINTS_PER_MM),
            b"<</Length %d/Filter/FlateDecode>>\nstream\n%s\nendstream" % (len(content_stream), content_stream),
            b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        )

    def _create_board(self) -> "cv2.aruco.CharucoBoard":
        dictionary = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_1000)
        return cv2.aruco.CharucoBoard(
            (self.columns, self.rows), self.square_mm, self.square_mm * 6 / CELLS_PER_SQUARE, dictionary
        )


def _assemble_pdf(*objects: bytes) -> bytes:
    """Return a PDF file of `objects`, numbered from 1. The first is the catalog."""
    body = b"%PDF-1.6\n"
    xref_table = b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, content in enumerate(objects, 1):
        xref_table += b"%010d 00000 n \n" % len(body)
        body += b"%d 0 obj\n%s\nendobj\n" % (number, content)
    return (
        body
        + xref_table
        + b"trailer\n<</Size %d/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF\n" % (len(objects) + 1, len(body))
    )
