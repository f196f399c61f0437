//go:build !selfcheck

package room

func (*Room) selfCheckLocked() {}
