"""What holds mean for a request: the slots that it may take, and the rules that come with them."""
