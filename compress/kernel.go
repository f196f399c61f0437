package compress

import (
	_ "embed"

	"github.com/residency/residency/device"
	"github.com/residency/residency/task"
)

//go:generate sh ../internal/ptx.sh decode

var (
	//go:embed decode.cl
	openCL string
	//go:embed decode.ptx
	ptx string

	source  = device.Source{OpenCL: openCL, PTX: ptx, Go: map[string]device.Func{kernelName: decodeInGo}}
	program = task.NewProgram(source)
)

const (
	kernelName = "decode_bfloat16"
	// pageItems is ITEMS in decode.cl, which reads only part of a page with fewer.
	pageItems = 128
)

// grid has one group of work items for each page.
func (r run) grid() (global, local [3]int) { return [3]int{r.pages * pageItems}, [3]int{pageItems} }

// decodeInGo is the kernel of decode.cl, for sim and for the host.
func decodeInGo(c *device.Call) error {
	decodePages(c.Args[0], c.Args[1], device.Scalar[uint32](c, 2))
	return nil
}

// decodePages fills plain, whose first element has the given index, from the pages that have it.
func decodePages(plain, coded []byte, first uint32) {
	for ; len(coded) > 0; coded = coded[pageBytes:] {
		(*page)(coded).decode(plain, first)
	}
}
