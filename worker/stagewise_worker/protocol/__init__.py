"""What Airflow's side and the machines write to the store for each other."""
