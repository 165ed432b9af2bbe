"""`airflow stagewise replay`."""
