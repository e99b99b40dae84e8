"""Tensors as bytes: strides, overlaps, chunks, copies and pages."""
