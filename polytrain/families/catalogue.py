"""The built-in recipes, named without importing them."""

# name: (module in this package, class, summary)
RECIPES = {
    "digits": ("classification", "Digits", "A small network on scikit-learn's 8x8 digits. Needs no data."),
    "classification": ("classification", "Classification", "A pretrained ConvNeXt on class folders."),
    "segmentation": ("segmentation", "Segmentation", "A feature pyramid on a ConvNeXt, for masks or polygons."),
    "voc-deeplabv3": ("segmentation", "VOCDeepLabV3", "DeepLabV3 with ResNet-101 on Pascal VOC 2012 and SBD."),
    "detection": ("detection", "Detection", "A detector without anchors, for COCO, VOC or YOLO files."),
    "openimages-retinanet": ("detection", "OpenImagesRetinaNet", "MLPerf's RetinaNet, with ResNeXt-50."),
    "volume": ("volume", "Volume", "A laptop-sized V-Net on NIfTI volumes or TFRecords."),
    "knee-vnet": ("volume", "KneeVNet", "The full V-Net, for knee MRI."),
    "video": ("video", "Video", "A laptop-sized C3D on UCF101's layout or class folders of videos."),
    "ucf101-c3d": ("video", "UCF101C3D", "The full C3D on UCF101."),
    "weak-segmentation": ("weak", "WeakSegmentation", "Masks learned from image labels alone, on ResNet-18."),
    "voc-weak": ("weak", "VOCWeak", "The same with ResNet-101, on Pascal VOC 2012 and SBD."),
}
