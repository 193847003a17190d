"""Metrics, probes, logging, traces and error reports."""
