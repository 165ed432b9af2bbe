"""Schedules attempts, free of Airflow and of any one back end. It reads only JSON."""
