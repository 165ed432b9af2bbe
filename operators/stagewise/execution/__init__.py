"""Joins the engine, the back ends and the report: following a task, and collecting a stage."""
