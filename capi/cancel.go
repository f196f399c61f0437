//go:build cgo && unix

package main

// #include "residency.h"
import "C"

import "context"

//export goCancelNew
func goCancelNew(out *C.rsd_cancel) C.int {
	return create(out, func() (*session, any, error) {
		c := new(canceller)
		c.ctx, c.fire = context.WithCancel(context.Background())
		return nil, c, nil
	})
}

//export goCancelFire
func goCancelFire(h C.rsd_cancel) C.int {
	return with(h, 0, func(_ context.Context, c *canceller) error {
		handles.remove(uint64(h))
		c.fire()
		return nil
	})
}
