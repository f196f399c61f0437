package main

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
)

// A checkpoint is the open files of a model's folder.
type checkpoint struct {
	config
	files   []*os.File
	tensors map[string]tensor
}

const singleFile, adapterFile = "model.safetensors", "adapter_config.json"

func openCheckpoint(dir string) (_ *checkpoint, err error) {
	c := &checkpoint{tensors: map[string]tensor{}}
	if c.config, err = readConfig(dir); err != nil {
		return nil, err
	}
	if _, err := os.Stat(filepath.Join(dir, adapterFile)); err == nil {
		return nil, fmt.Errorf("%w: %s has %s, and adapters are not applied; merge it into the weights", errModel, dir, adapterFile)
	}
	// An index says which file has each tensor. One file needs none, and comes first.
	var index struct {
		Files map[string]string `json:"weight_map"`
	}
	names := []string{singleFile}
	if _, err := os.Stat(filepath.Join(dir, singleFile)); err != nil {
		if err := readJSON(filepath.Join(dir, singleFile+".index.json"), &index); errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("%w: %s has neither %s nor its index", errModel, dir, singleFile)
		} else if err != nil {
			return nil, err
		}
		names = slices.Compact(slices.Sorted(maps.Values(index.Files)))
	}
	for _, name := range names {
		if err := c.open(dir, name, index.Files); err != nil {
			return nil, errors.Join(fmt.Errorf("%w: %s: %w", errModel, filepath.Join(dir, name), err), c.close())
		}
	}
	return c, nil
}

// open adds the tensors of one file. Unless index is nil, those are the ones that it puts there.
func (c *checkpoint) open(dir, name string, index map[string]string) error {
	if !filepath.IsLocal(name) {
		return errors.New("the index names a file outside the folder")
	}
	f, err := os.Open(filepath.Join(dir, name))
	if errors.Is(err, fs.ErrNotExist) {
		return errors.New("this shard is missing")
	} else if err != nil {
		return err
	}
	c.files = append(c.files, f)
	info, err := f.Stat()
	if err != nil {
		return err
	}
	all, err := readHeader(f, info.Size())
	for _, t := range all {
		if t.file = f; index == nil || index[t.name] == name {
			c.tensors[t.name] = t
		}
	}
	return err
}

// ends names the tensors that turn tokens into vectors, and vectors into scores. As in transformers,
// tie_word_embeddings only lets one stand in for the other where that is missing.
func (c *checkpoint) ends() (embedding, head string) {
	embedding, head = "model.embed_tokens.weight", "lm_head.weight"
	if _, ok := c.tensors[head]; !ok && c.Tied {
		return embedding, embedding
	}
	if _, ok := c.tensors[embedding]; !ok && c.Tied {
		return head, head
	}
	return embedding, head
}

// find returns a tensor that the kernels can read as the given shape.
func (c *checkpoint) find(name string, shape []int) (tensor, error) {
	t, ok := c.tensors[name]
	switch {
	case !ok:
		return t, fmt.Errorf("%w: it has no tensor %s", errModel, name)
	case t.typ == unknownType:
		return t, fmt.Errorf("%w: tensor %s has type %q, and only %v are known", errModel, name, t.Type, typeNames)
	case !slices.Equal(t.Shape, shape):
		return t, fmt.Errorf("%w: tensor %s has shape %v, and config.json implies %v", errModel, name, t.Shape, shape)
	}
	return t, nil
}

func (c *checkpoint) close() (err error) {
	for _, f := range c.files {
		err = errors.Join(err, f.Close())
	}
	return err
}
