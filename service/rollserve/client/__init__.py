"""The SDK. Private: import its public names from `rollserve`."""
