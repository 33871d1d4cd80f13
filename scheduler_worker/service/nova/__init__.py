"""What a worker does only behind Nova: claiming in Placement, and asking the bridge for news."""
