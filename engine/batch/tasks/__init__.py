"""What a job asks of each line, and which fields and columns the answer makes."""
