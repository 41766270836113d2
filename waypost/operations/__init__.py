"""What an operator does with a whole machine or cluster, built on the client."""
