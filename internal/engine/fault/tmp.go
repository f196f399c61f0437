package fault

import "errors"

// ErrBrokenPromise is matched by the error of a lease whose victim could not be saved.
var ErrBrokenPromise = errors.New("broken promise")
