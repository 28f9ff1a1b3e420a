"""What creates, observes and stores. A back end never decides."""
