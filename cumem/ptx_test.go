package cumem

import (
	"errors"
	"testing"

	"github.com/residency/residency/device"
)

func TestDemandsAreReadFromPTX(t *testing.T) {
	row := demands{block: [3]int{128, 1, 1}}
	for ptx, want := range map[string]demands{
		".entry k() .reqntid 128 {}":                                    row,
		".entry k\n.reqntid 0x80U\n{}":                                  row,
		".entry k(.param .u64 a // )\n) .reqntid /* 1 */ 128 {}":        row,
		`.file 1 "a//b" .entry k() .pragma "nounroll"; .reqntid 128 {}`: row,
		".entry k(); .entry k() .reqntid 128 {} .entry kk() {}":         row,
		".entry k() .minnctapersm 2 .reqntid 8 ,4, 2 {}":                {block: [3]int{8, 4, 2}},
		".entry k() .reqntid 8, 4 .reqnctapercluster 2, 2 {}":           {block: [3]int{8, 4, 1}, cluster: [3]int{2, 2, 1}},
		".entry k(.param .u64 a, .param .texref b) {}":                  {opaque: ".texref"},
		".entry k() {} .entry kk() .reqntid 128 {}":                     {},
		".entry k(); .entry other() .reqntid 128 {}":                    {},
		".entry k() // .reqntid 128\n{}":                                {},
		".global .texref t; .entry k() .maxntid 128 {}":                 {},
	} {
		if got := readDeclarations(ptx)["k"].demands; got != want {
			t.Errorf("%q: got %+v, want %+v", ptx, got, want)
		}
	}
}

func TestKernelWithOpaqueParameterIsRefused(t *testing.T) {
	k := kernel{demands: demands{opaque: ".texref"}, maxThreads: 1, maxBlock: [3]int{1, 1, 1}, maxGrid: [3]int{1, 1, 1}}
	if err := k.Check(device.Launch{Global: [3]int{1}}); !errors.Is(err, device.ErrInvalid) {
		t.Errorf("got error %v", err)
	}
}
