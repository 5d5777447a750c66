"""Annotation files: COCO, YOLO, labelme, Pascal VOC, CVAT and Real-IAD."""
