"""Trainers' plug-ins. Each imports its trainer only when it is used."""
