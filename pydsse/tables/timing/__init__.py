"""When readings were taken: from stamps to intervals, and from each meter's clock to common steps."""
