"""Converts devices to and from Caffe2's options and each framework's spelling."""
