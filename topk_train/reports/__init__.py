"""What is written about finished runs: `report.html`, and comparisons of losses."""
