"""`airflow stagewise doctor`."""
