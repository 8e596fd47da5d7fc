"""Grounding DINO and RF-DETR, and what they share."""
