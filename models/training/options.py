"""Enumerated training options. This module imports neither NumPy nor torch, so the command line can load it quickly."""

from enum import Enum


class WeightInitialization(str, Enum):
    """The initial weights of the compact method. `AUTO` selects `IMAGENET` for small data sets."""

    AUTO = "auto"
    SCRATCH = "scratch"
    IMAGENET = "imagenet"


class BackboneArchitecture(str, Enum):
    """The pretrained ImageNet networks."""

    RESNET_W = "resnet-w"
    RESNET_D = "resnet-d"
    RESNET_50 = "resnet-50"
    VGG16 = "vgg16"


class TransferBackbone(str, Enum):
    """The architectures that the vgg16 method can fine-tune."""

    VGG16 = "vgg16"
    RESNET_50 = "resnet-50"


class SpeckleNetwork(str, Enum):
    """The networks of the speckle method: the compact one, or any `BackboneArchitecture`."""

    COMPACT = "compact"
    RESNET_W = "resnet-w"
    RESNET_D = "resnet-d"
    RESNET_50 = "resnet-50"
    VGG16 = "vgg16"


class BackboneBlock(str, Enum):
    """The feature sources of the hybrid method: VGG16's blocks 3 to 5, and the blocks of ResNet-50's last stage."""

    VGG16_3 = "vgg16-3"
    VGG16_4 = "vgg16-4"
    VGG16_5 = "vgg16-5"
    RESNET_1 = "resnet-1"
    RESNET_2 = "resnet-2"
    RESNET_3 = "resnet-3"


class ClassifierType(str, Enum):
    """The classifiers that the hybrid method compares. Only `LR` and `SVM` can be exported to a model."""

    DT = "dt"  # decision tree
    ET = "et"  # extra trees
    RF = "rf"  # random forest
    KNN = "knn"  # k nearest neighbours
    LR = "lr"  # logistic regression
    SVM = "svm"  # linear support vector machine
