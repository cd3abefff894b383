"""Support for "hosts": the training frameworks that iterate a loader, such as Lightning."""
