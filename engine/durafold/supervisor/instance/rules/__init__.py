"""Pure rules for an instance's replica, wakes and moves."""
