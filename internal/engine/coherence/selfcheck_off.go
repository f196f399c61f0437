//go:build !selfcheck

package coherence

import "sync"

func (*State) selfCheckLocked() {}

func assertLocked(*sync.Mutex) {}
