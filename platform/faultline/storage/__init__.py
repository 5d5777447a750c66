"""What is kept between runs: features, results, holdouts and feedback."""
