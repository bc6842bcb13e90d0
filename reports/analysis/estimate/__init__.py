"""Estimates of a whole server, from kernels and engines that were measured on other models."""
