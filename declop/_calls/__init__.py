"""Recording the calls that a program makes, as samples for the checker and the tuner."""
