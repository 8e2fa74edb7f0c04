"""What the back ends of serving engines share."""
