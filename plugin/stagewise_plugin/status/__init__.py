"""What the Stages tab and `airflow stagewise status` show."""
