"""scheduler-agent: measures the machine that it runs on, and publishes reports of it."""
