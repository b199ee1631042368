"""Compilation of the pipeline's Numba kernels before the first frame."""

from functools import cache

import cv2
import numpy as np

from seedline.edge.belt.pipeline.association import VelocityVariance, find_match_candidates
from seedline.edge.belt.pipeline.motion_model import MotionModel
from seedline.models.adaptation.appearance import measure_appearance
from seedline.models.adaptation.correction import PhotometricCorrection
from seedline.models.adaptation.crop_correction import correct_crops
from seedline.models.crop_format import CropFormat
from seedline.models.segmentation.background import build_uniform_background
from seedline.models.segmentation.cropping import extract_crops
from seedline.models.segmentation.segmenter import Segmenter
from seedline.models.segmentation.splitting import split_touching_seeds


@cache
def compile_kernels() -> None:
    """Compile the pipeline's Numba kernels, by running them on two touching discs, a notched square and a scratch.

    A line starts with an empty belt, so otherwise the first seeds would stall it for seconds while kernels compile.
    """
    side_px = 64
    radius_px = 12
    image = np.zeros((side_px, side_px, 1), np.uint8)
    for sign in (-1, 1):
        cv2.circle(image, (side_px // 2 + sign * (radius_px - 1), side_px // 2), radius_px, (255,), cv2.FILLED)
    background = build_uniform_background(np.zeros(1), side_px, 1)
    segmentation = Segmenter(side_px, side_px).segment_image(image, background, 10, np.pi * radius_px**2)
    notched = cv2.line(np.ones((side_px, side_px), np.uint8), (side_px // 2, 0), (side_px // 2, side_px // 2), (0,), 3)
    list(split_touching_seeds(notched, side_px**2 / 2, 10))
    scratch = cv2.line(np.zeros_like(image), (0, 0), (0, side_px), (255,))
    Segmenter(side_px, side_px).segment_image(scratch, background, 10)
    crops = extract_crops(segmentation, segmentation.blobs, CropFormat(8, 8, None), None)
    measure_appearance(correct_crops(crops, PhotometricCorrection(gamma=2.0)))
    candidates = find_match_candidates(np.ones((5, 2)), np.full((5, 2), 2.0), 1, VelocityVariance())
    candidates.update_variance(VelocityVariance(), candidates.select_best(1), 1)
    MotionModel().predict_arrivals([[(0, 0, 0, 0)]], 1, 0, 1)
