"""Airflow's way to a store, and what it keeps there from one run to the next."""
