"""Images with boxes, from COCO's JSON."""
