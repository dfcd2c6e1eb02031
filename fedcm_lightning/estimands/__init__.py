"""What is asked: who, what is set, which outcome and on which scale; and the result that comes back."""
